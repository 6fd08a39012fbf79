"""`squall select`: the frames most worth labelling, and their files for annotation tools."""
