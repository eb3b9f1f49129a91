"""The steps of the one decoder. Other packages use `regraft.data.decode`."""
