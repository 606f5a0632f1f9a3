//! Keeping the program's panics away from buffers in flight.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs the program's code, such as its logger, where the caller may have buffers in flight.
/// Unwinding would free them before they had been taken back.
pub fn contain(work: impl FnOnce()) {
    // Dropping the payload could panic again.
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(std::mem::forget);
}

#[cfg(test)]
mod tests {
    use std::panic::resume_unwind;

    #[test]
    fn neither_a_panic_nor_its_payload_unwinds_the_caller() {
        struct Payload;

        impl Drop for Payload {
            fn drop(&mut self) {
                resume_unwind(Box::new(()));
            }
        }

        super::contain(|| resume_unwind(Box::new(Payload)));
    }
}
