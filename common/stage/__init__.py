"""From flags to a Run, and from a Run to calls of the other folders. Only this one knows either."""
