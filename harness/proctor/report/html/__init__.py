"""The HTML report and the server of `proctor view`."""
