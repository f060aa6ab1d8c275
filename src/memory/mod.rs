//! Memory shared between ranks.
