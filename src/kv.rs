//! Transfers of KV-cache pages.
