//! Remote calls, locks and streams, between real processes.
//!
//! The tests in `faults` modules kill and stop processes, which libfabric's `shm` provider may not
//! survive.

/// Asserts that a call fails in this way, that it may have run or not, and that it says these things.
macro_rules! assert_fails {
    ($result:expr, $kind:ident, $may_have_run:expr $(, $part:expr)*) => {{
        let error = $result.map(drop).expect_err("the call should have failed");
        let expected = (weftlink::rpc::ErrorKind::$kind, $may_have_run);
        assert_eq!((error.kind(), error.may_have_run()), expected, "{error}");
        $(assert!(error.to_string().contains($part), "no {:?} in: {error}", $part);)*
    }};
}

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

mod harness;
mod locks;
mod rpc;
mod streams;
#[cfg(feature = "urma")]
mod urma;
