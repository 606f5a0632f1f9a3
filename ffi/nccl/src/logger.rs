//! Sends Weftlink's log, the engine's included, to NCCL's logger.

use std::ffi::CString;
use std::fmt::Arguments;
use std::io::Write;
use std::sync::{PoisonError, RwLock};

use log::{Level, LevelFilter, Metadata, Record};

use crate::abi::{Logger, NCCL_ALL, NCCL_INIT, NCCL_LOG_INFO, NCCL_LOG_WARN, NCCL_NET};

static LOGGER: RwLock<Option<Logger>> = RwLock::new(None);

struct Bridge;

impl log::Log for Bridge {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        about.level() <= Level::Info
    }

    fn log(&self, record: &Record<'_>) {
        write(record.level() <= Level::Warn, *record.args());
    }

    fn flush(&self) {}
}

pub(crate) fn install(logger: Option<Logger>) {
    if logger.is_some() {
        *LOGGER.write().unwrap_or_else(PoisonError::into_inner) = logger;
    }
    // It fails only if it has been done before.
    let _ = log::set_logger(&Bridge);
    log::set_max_level(LevelFilter::Info);
}

/// Unlike `log::warn!`, it works before [`install`].
pub(crate) fn warn(text: Arguments<'_>) {
    write(true, text);
}

fn write(is_warning: bool, text: Arguments<'_>) {
    let text = format!("NET/Weftlink : {text}").replace('\0', "");
    let logger = *LOGGER.read().unwrap_or_else(PoisonError::into_inner);
    let Some(logger) = logger else {
        if is_warning {
            let _ = writeln!(std::io::stderr(), "{text}");
        }
        return;
    };
    let (level, subsystems) =
        if is_warning { (NCCL_LOG_WARN, NCCL_ALL) } else { (NCCL_LOG_INFO, NCCL_INIT | NCCL_NET) };
    let text = CString::new(text).unwrap_or_default();
    // SAFETY: the format takes one string.
    unsafe { logger(level, subsystems, c"weftlink".as_ptr(), 0, c"%s".as_ptr(), text.as_ptr()) };
}
