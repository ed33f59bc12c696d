"""Load-testing an OpenAI-compatible server. Nothing here is public: the interface is `benchfleet endpoint`."""
