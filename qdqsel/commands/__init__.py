"""The commands on a model. Each opens a job, and hands it to the pipeline."""
