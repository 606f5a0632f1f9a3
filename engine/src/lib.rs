//! Weftlink's protocols: matching, rendezvous, flow control and windows.
