"""Guards the server against its clients: who may call, and how much memory an upload or a reply may hold."""
