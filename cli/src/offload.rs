//! `weftlink offload`.

use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::{SigSet, Signal};
use weftlink::Builder;
use weftlink::transport::settings::{parse_bytes, parse_switch};
use weftlink_offload::{DEFAULT_MAX_QUEUE, LONGEST_QUEUE};

use crate::backends::parse_backend;
use crate::error::Result;
use crate::output::Output;

/// The start of the server's one line of output, which ends with its socket.
pub(crate) const LISTENING: &str = "Listening at ";

#[derive(clap::Subcommand)]
pub(crate) enum Offload {
    /// Serve any number of ranks and jobs, until SIGTERM or SIGINT
    Serve(Serve),
}

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Where to listen. With no port it is 9999, and with port 0 any that is free
    #[arg(long, value_name = "HOST:PORT", default_value = "0.0.0.0:9999")]
    listen: String,

    /// How many collectives a client may have pending
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_QUEUE, value_parser = parse_queue)]
    #[arg(allow_negative_numbers = true)]
    max_queue: usize,

    /// Keep the server's buffers registered with the adapter between collectives
    #[arg(long, value_name = "on|off", default_value = "on", default_missing_value = "on")]
    #[arg(num_args = 0..=1, value_parser = |text: &str| parse_switch(text).ok_or("it must be on or off"))]
    #[arg(action = clap::ArgAction::Set)]
    lazy_unpinning: bool,

    /// The most that lazy unpinning keeps registered
    #[arg(long, value_name = "SIZE", default_value = "256M")]
    #[arg(value_parser = |text: &str| parse_bytes(text).ok_or("it must be a size, such as 512M"))]
    max_pinned: usize,

    /// Use only this backend, or these, separated by commas [default: WEFTLINK_BACKEND, or all]
    #[arg(long, value_name = "NAME", value_parser = parse_backend)]
    backend: Option<String>,
}

fn parse_queue(text: &str) -> Result<usize, String> {
    let length = text.trim().parse().ok().filter(|it| (1..=LONGEST_QUEUE).contains(it));
    length.ok_or(format!("it must be a number from 1 to {LONGEST_QUEUE}"))
}

impl Offload {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Self::Serve(Serve { listen, max_queue, lazy_unpinning, max_pinned, backend }) = self;
        let failed = |cause| weftlink::transport::Error::system("watch for signals", cause);
        // Before any thread starts, so that all inherit the mask.
        let endings = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
        endings.thread_block().map_err(|cause| failed(cause.into()))?;
        let is_stopping: &AtomicBool = Box::leak(Box::default());
        let watch = move || is_stopping.store(endings.wait().is_ok(), Relaxed);
        std::thread::Builder::new().spawn(watch).map_err(failed)?;

        let kept = if lazy_unpinning { format!("{max_pinned}B") } else { "off".to_owned() };
        let mut builder = Builder::new().setting("WEFTLINK_REGISTRATION_CACHE", kept);
        if let Some(names) = backend {
            builder = builder.backend(&names);
        }
        let server = builder.offload_server(&listen, max_queue)?;
        Output::of_rank(0).line(format_args!("{LISTENING}{}", server.socket()));
        server.run(is_stopping);
        Ok(ExitCode::SUCCESS)
    }
}
