"""The verbs that Python users, the command line and the server all call."""
