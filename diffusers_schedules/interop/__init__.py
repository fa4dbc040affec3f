"""All that reads or imitates diffusers: configs, the scheduler classes, export, and driving a pipeline."""
