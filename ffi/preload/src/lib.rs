//! A preload library that moves a program's TCP connections to shared memory or RDMA.
//!
//! A connection starts as TCP, whose calls are only counted. Once it is busy, its two ends look for
//! each other (`meeting`), and link a stream of their processes' endpoints (`fabric`). Each direction
//! then switches by itself (`channel`). The kernel's socket stays open for addresses, options and the
//! connection's end, and takes over again if the descriptor goes out of sight (`leaving`).
//!
//! `calls` has the C functions. They look a descriptor up in `table`, which takes no lock. All else
//! is in the `world`, behind one lock, which only a thread that is `inside` takes.

#![cfg(all(target_env = "gnu", any(target_arch = "x86_64", target_arch = "aarch64")))]

#[macro_use]
mod real;

mod calls;
mod channel;
mod descriptors;
mod epoll;
mod fabric;
mod heap;
mod inside;
mod kernel;
mod leaving;
mod meeting;
mod own;
mod polling;
mod report;
mod service;
mod sharing;
mod signals;
mod socket;
mod table;
mod tally;
mod transfer;
mod waiting;
mod world;

use std::sync::OnceLock;

use weftlink_engine::Domain;
use weftlink_services::stream::SocketSettings;
use weftlink_transport::settings::Settings;

use crate::inside::Inside;

/// Read as the library loads, because servers overwrite their environment to set their title.
struct Config {
    variables: Settings,
    sockets: SocketSettings,
}

static CONFIG: OnceLock<Config> = OnceLock::new();

/// Without one, no socket is tracked, and every call goes to the C library.
fn config() -> Option<&'static Config> {
    CONFIG.get()
}

fn read_config() -> weftlink::Result<Config> {
    let variables = Settings::from_env();
    Domain::choose(&weftlink::backends(), variables.text("WEFTLINK_BACKEND")?)?;
    weftlink::log_to_stderr(&variables, None)?;
    Ok(Config { sockets: SocketSettings::read(&variables)?, variables })
}

extern "C" fn start() {
    let _inside = Inside::enter();
    heap::watch_forks();
    match read_config() {
        Ok(config) => {
            sharing::watch_forks();
            leaving::watch_exit();
            CONFIG.get_or_init(|| config);
        }
        Err(error) => report::warn(format_args!("{error}; connections stay on TCP")),
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;
