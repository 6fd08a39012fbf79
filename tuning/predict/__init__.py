"""Segmentation of images and videos into output files, and ONNX export."""
