"""Where the proxies send clients, and what their hosts report. No I/O."""
