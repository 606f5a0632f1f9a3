//! What the engine has logged on this thread.

use std::cell::{Cell, RefCell};

thread_local!(static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });
thread_local!(static IS_FAULTY: Cell<bool> = const { Cell::new(false) });

struct Journal;

impl log::Log for Journal {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        LINES.with_borrow_mut(|lines| lines.push(record.args().to_string()));
        if IS_FAULTY.get() {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    fn flush(&self) {}
}

pub(super) fn start() {
    // Another test may have been first.
    let _ = log::set_logger(&Journal);
    log::set_max_level(log::LevelFilter::Warn);
    LINES.take();
    IS_FAULTY.take();
}

/// The logger panics after each line of this thread's.
pub(super) fn make_faulty() {
    IS_FAULTY.set(true);
}

pub(super) fn lines() -> Vec<String> {
    LINES.with_borrow(Vec::clone)
}

pub(super) fn count(words: &str) -> usize {
    lines().iter().filter(|line| line.contains(words)).count()
}
