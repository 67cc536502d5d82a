"""Provides fast forms of ResNet-32's convolution and batch norm."""
