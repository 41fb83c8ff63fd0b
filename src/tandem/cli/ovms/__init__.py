"""`tandem ovms`: OpenVINO Model Server's launch lines and files."""
