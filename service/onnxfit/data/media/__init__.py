"""What archives of images and of audio share: their files, class folders, tables of names, and parts."""
