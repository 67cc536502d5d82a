"""Reading data sets, and batched augmentation."""
