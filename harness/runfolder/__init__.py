"""The run folder: the path of each file, and code to read and write the files that the agents own."""
