"""The codec: annotations become a plan, which two back ends interpret. It knows no message."""
