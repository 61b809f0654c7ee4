"""What users do around the compiler. Each tool imports only what it needs."""
