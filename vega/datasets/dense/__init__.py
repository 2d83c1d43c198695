"""Images whose targets lie on them: masks, boxes, or the same image at a larger size."""
