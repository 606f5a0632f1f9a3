//! The LTTng sink.
//!
//! Everything that touches lttng-ust, the tracepoints as well as their probes, is in one shared
//! object (`probes.c`), which is embedded here and loaded from memory. So the program starts without
//! lttng-ust, and has no tracepoint section that its linker could drop.
//!
//! lttng-ust starts threads, leaves files in `/dev/shm`, and aborts if a sandbox later denies it
//! `membarrier`. So it is not loaded until there is a session daemon for it to talk to.

use std::error::Error;
use std::ffi::{CString, c_int, c_uint};
use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStringExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use libloading::os::unix::{Library, RTLD_NOW};
use rustix::fs::{Access, MemfdFlags, access, memfd_create};

use crate::schema::{Origin, SESSION_VARIABLE, Value};
use crate::{GATE, events};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/probes.so"));

/// The session, the job and the rank come before an event's own fields.
const LEADING_WORDS: usize = 3;
const MAX_FIELDS: usize = 12;
/// The room for all the texts of one event. Longer ones are cut.
const TEXT_BYTES: usize = 1024;

const _: () = {
    let mut index = 0;
    while index < events::EVENTS.len() {
        assert!(events::EVENTS[index].fields.len() <= MAX_FIELDS);
        index += 1;
    }
};

/// Room for a second call site of the first event, whose state lttng-ust then keeps up to date.
/// Lying in this program, it is read with no pointer to follow. `probes.c` asserts the layout.
#[repr(C)]
pub(crate) struct Sentinel {
    before: [AtomicU64; 3],
    state: AtomicU32,
    after: [AtomicU32; 25],
}

impl Sentinel {
    pub(crate) const fn new() -> Self {
        Self {
            before: [const { AtomicU64::new(0) }; _],
            state: AtomicU32::new(0),
            after: [const { AtomicU32::new(0) }; _],
        }
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> u32 {
        self.state.load(Relaxed)
    }
}

/// A list of one call site. lttng-ust keeps its address.
static SENTINELS: [&Sentinel; 1] = [&GATE.sentinel];

struct Probes {
    record: unsafe extern "C" fn(event: c_uint, words: *const u64),
    wants_any: extern "C" fn() -> c_int,
    unwatch: unsafe extern "C" fn(*const &Sentinel),
    session: u64,
}

static PROBES: OnceLock<Option<Probes>> = OnceLock::new();

fn probes() -> Option<&'static Probes> {
    PROBES.get()?.as_ref()
}

/// Files of which a running daemon has at least one. It is unset until loading is allowed.
static SIGNS_OF_A_DAEMON: OnceLock<Vec<CString>> = OnceLock::new();

/// Where root's daemon and this user's have their sockets, for programs and for `lttng`.
fn signs_of_a_daemon() -> Vec<CString> {
    let home = std::env::var_os("LTTNG_HOME").or_else(|| std::env::var_os("HOME"));
    let folders = [Some("/var/run/lttng".into()), home.map(|home| Path::new(&home).join(".lttng"))];
    let sockets =
        |folder: PathBuf| ["lttng-ust-sock-8", "client-lttng-sessiond"].map(|it| folder.join(it));
    let paths = folders.into_iter().flatten().flat_map(sockets);
    paths.filter_map(|path| CString::new(path.into_os_string().into_vec()).ok()).collect()
}

pub(crate) fn start(wanted: Option<bool>) {
    // With the second, lttng-ust 2.14 finds a daemon anywhere.
    let is_expected = || {
        [SESSION_VARIABLE, "LTTNG_UST_APP_PATH"].iter().any(|name| std::env::var_os(name).is_some())
    };
    match wanted.or_else(|| is_expected().then_some(true)) {
        Some(true) => load_once(),
        Some(false) => {}
        None => {
            SIGNS_OF_A_DAEMON.get_or_init(signs_of_a_daemon);
            look_for_daemon();
        }
    }
}

pub(crate) fn look_for_daemon() {
    let mut signs = SIGNS_OF_A_DAEMON.get().into_iter().flatten();
    if PROBES.get().is_none() && signs.any(|path| access(path.as_c_str(), Access::EXISTS).is_ok()) {
        load_once();
    }
}

fn load_once() {
    let report = |cause| {
        let log = AssertUnwindSafe(|| log::info!("LTTng cannot trace this process: {cause}"));
        // The caller may have buffers in flight, and the logger must not unwind it past them.
        catch_unwind(log).unwrap_or_else(std::mem::forget);
    };
    PROBES.get_or_init(|| load().map_err(report).ok());
}

fn load() -> Result<Probes, Box<dyn Error>> {
    let session = std::env::var(SESSION_VARIABLE).ok().and_then(|text| text.parse().ok());
    // It is never unloaded, for any thread may be in a probe.
    let object = std::mem::ManuallyDrop::new(open()?);
    // SAFETY: these are the types in `probes.c`. The sentinel is static, and is taken back before
    // this library is unloaded.
    unsafe {
        let probes = Probes {
            record: *object.get(b"weftlink_probes_record")?,
            wants_any: *object.get(b"weftlink_probes_want_any")?,
            unwatch: *object.get(b"weftlink_probes_unwatch")?,
            session: session.unwrap_or(0),
        };
        let watch: unsafe extern "C" fn(*const &Sentinel) =
            *object.get(b"weftlink_probes_watch")?;
        watch(SENTINELS.as_ptr());
        libc::atexit(unwatch);
        Ok(probes)
    }
}

fn open() -> Result<Library, Box<dyn Error>> {
    // Another copy of Weftlink in this process may have loaded it. Twice would double each event.
    // SAFETY: this runs no code.
    let loaded =
        unsafe { Library::open(Some(env!("PROBES_SONAME")), RTLD_NOW | libc::RTLD_NOLOAD) };
    if let Ok(object) = loaded {
        return Ok(object);
    }
    let mut file = File::from(memfd_create("weftlink-probes", MemfdFlags::CLOEXEC)?);
    file.write_all(OBJECT)?;
    // It stays open, or the loader would take the next file with its number for this one.
    let path = format!("/proc/self/fd/{}", file.into_raw_fd());
    // SAFETY: its constructors only register it with lttng-ust.
    Ok(unsafe { Library::open(Some(path), RTLD_NOW) }?)
}

/// Runs at exit, and also when the library that holds the sentinel is closed with `dlclose`.
extern "C" fn unwatch() {
    if let Some(probes) = probes() {
        // SAFETY: it is the list that was watched.
        unsafe { (probes.unwatch)(SENTINELS.as_ptr()) };
    }
}

pub(crate) fn wants_any() -> bool {
    probes().is_some_and(|probes| (probes.wants_any)() != 0)
}

pub(crate) fn record(event: usize, origin: &Origin, values: &[Value<'_>]) {
    let Some(probes) = probes() else { return };
    let mut words = [0; LEADING_WORDS + MAX_FIELDS];
    words[..LEADING_WORDS].copy_from_slice(&[probes.session, origin.job, origin.rank as u64]);
    let mut texts = [0; TEXT_BYTES + MAX_FIELDS];
    let mut free = &mut texts[..];
    for (word, value) in words[LEADING_WORDS..].iter_mut().zip(values) {
        *word = match *value {
            Value::Number(number) => number,
            Value::Text(text) => {
                // What is held back leaves every later text its zero.
                let len = text.floor_char_boundary(free.len().saturating_sub(MAX_FIELDS));
                let copy;
                (copy, free) = free.split_at_mut(len + 1);
                copy[..len].copy_from_slice(&text.as_bytes()[..len]);
                copy.as_ptr().expose_provenance() as u64
            }
        };
    }
    // SAFETY: the probes were made from the same catalogue as `values`, and each text ends in a zero.
    unsafe { (probes.record)(event as c_uint, words.as_ptr()) };
}
