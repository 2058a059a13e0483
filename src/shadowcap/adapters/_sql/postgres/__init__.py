"""The PostgreSQL adapters. They record raw cells, and replay them to the driver as wire protocol messages."""
