"""Label tables: file formats, column inference, and the manifest of slides that they yield."""
