//! The thread that looks after an endpoint while NCCL does not.
//!
//! NCCL stops calling once its own requests are done. Its peer may need this end for longer: to
//! repeat what a failed rail has lost, or to bring that rail back.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use weftlink::transport::thread::spawn_without_signals;
use weftlink_engine::SharedEndpoint;

use crate::abi::ncclSystemError;
use crate::failure::{Failure, Result};

const REST: Duration = Duration::from_millis(25);
/// What has just happened is likely to be followed by more.
const SHORT_REST: Duration = Duration::from_micros(200);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static AT_WORK: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Attendant {
    flags: Arc<Flags>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Flags {
    nccl_has_polled: AtomicBool,
    is_stopping: AtomicBool,
}

impl Attendant {
    pub(crate) fn start(endpoint: &SharedEndpoint, is_wanted: bool) -> Result<Self> {
        static EXIT_HOOK: Once = Once::new();
        // SAFETY: the library is never unloaded.
        EXIT_HOOK.call_once(|| _ = unsafe { libc::atexit(stop_all) });
        let flags = Arc::new(Flags::default());
        let work = (endpoint.clone(), flags.clone());
        let spawn = || spawn_without_signals("weftlink-nccl", move || attend(&work.0, &work.1));
        let thread = is_wanted.then(spawn).transpose().map_err(|cause| {
            Failure::new(ncclSystemError, format_args!("cannot start a thread: {cause}"))
        })?;
        Ok(Self { flags, thread })
    }

    /// Keeps the thread away for a while.
    #[inline(always)]
    pub(crate) fn note_poll(&self) {
        self.flags.nccl_has_polled.store(true, Relaxed);
    }
}

impl Drop for Attendant {
    fn drop(&mut self) {
        self.flags.is_stopping.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

fn attend(endpoint: &SharedEndpoint, flags: &Flags) {
    while !flags.is_stopping.load(Relaxed) {
        let mut happened = false;
        if !flags.nccl_has_polled.swap(false, Relaxed) {
            AT_WORK.fetch_add(1, SeqCst);
            happened = !IS_EXITING.load(SeqCst) && endpoint.attend();
            AT_WORK.fetch_sub(1, SeqCst);
        }
        std::thread::park_timeout(if happened { SHORT_REST } else { REST });
    }
}

/// The fabrics' libraries are about to be taken apart, and not every version has a `finalize`.
extern "C" fn stop_all() {
    IS_EXITING.store(true, SeqCst);
    // After a fork, the count may be of threads that this process does not have.
    let deadline = Instant::now() + Duration::from_secs(1);
    while AT_WORK.load(SeqCst) > 0 && Instant::now() < deadline {
        std::thread::sleep(SHORT_REST);
    }
}
