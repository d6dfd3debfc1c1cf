"""What `record` and `tap` share: judging, showing, serving and recording traffic as it comes."""
