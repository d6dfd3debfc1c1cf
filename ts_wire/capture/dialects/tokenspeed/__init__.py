"""The dialect of TokenSpeed, and of SGLang, whose messages are alike."""
