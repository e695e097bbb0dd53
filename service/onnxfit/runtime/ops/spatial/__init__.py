"""Operators on images and volumes: convolutions, pools, resizing and sampling."""
