"""The process around ulprit: files, scripts, generators, the terminal and the environment."""
