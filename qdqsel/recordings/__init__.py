"""From a program's recorded calls to the options that its models need, and the folder of their results."""
