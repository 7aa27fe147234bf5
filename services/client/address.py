"""Where clients look for a control plane unless told otherwise."""

LOCAL_SERVER = "http://127.0.0.1:8700"
