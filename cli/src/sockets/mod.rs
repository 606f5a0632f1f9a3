//! `weftlink sockets`.

mod library;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use weftlink::transport::settings::{SettingError, Settings};
use weftlink_bootstrap::Secret;
use weftlink_services::stream::SocketSettings;

use crate::backends::parse_backend;
use crate::error::{Error, Result};
use crate::{launch, output};

#[derive(clap::Args)]
pub(crate) struct Sockets {
    /// Accelerate only the connections with one of these ports at either end, such as 80,8000-8099
    #[arg(long, value_name = "PORTS", value_parser = setting(SocketSettings::PORTS))]
    ports: Option<String>,

    /// As each connection ends, say what carried its bytes, and why: on stderr, or at the end of FILE
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = SocketSettings::STDERR)]
    report: Option<PathBuf>,

    /// Find peers on other hosts through these UDP ports. Each process takes one [default: off]
    #[arg(long, value_name = "PORTS", value_parser = setting(SocketSettings::DISCOVERY))]
    discovery: Option<String>,

    /// Look for a connection's peer after this many reads and writes. 4 KiB count as one [default: 16]
    #[arg(long, value_name = "N", value_parser = setting(SocketSettings::AFTER))]
    #[arg(allow_negative_numbers = true)]
    after: Option<String>,

    /// The most unread bytes that a connection keeps [default: 4M]
    #[arg(long, value_name = "SIZE", value_parser = setting(SocketSettings::BUFFER))]
    buffer: Option<String>,

    /// Use only this backend, or these, separated by commas [default: all but tcp]
    #[arg(long, value_name = "NAME", value_parser = parse_backend)]
    backend: Option<String>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Checks an option as the library will check its variable.
fn setting(name: &'static str) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| {
        let mut settings = Settings::default();
        settings.set(name, text);
        let refusal = |error: SettingError| format!("it must be {}", error.expected);
        SocketSettings::read(&settings).map(|_| text.to_owned()).map_err(refusal)
    }
}

impl Sockets {
    /// Becomes the program, which so gets this process's id and its signals.
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let Self { ports, report, discovery, after, buffer, backend, command } = self;
        let (mut program, mut settings) = (Command::new(&command[0]), Settings::from_env());
        for (name, value) in [
            (SocketSettings::PORTS, ports.map(OsString::from)),
            (SocketSettings::REPORT, report.map(OsString::from)),
            (SocketSettings::DISCOVERY, discovery.map(OsString::from)),
            (SocketSettings::AFTER, after.map(OsString::from)),
            (SocketSettings::BUFFER, buffer.map(OsString::from)),
            ("WEFTLINK_BACKEND", backend.map(OsString::from)),
        ] {
            if let Some(value) = value {
                program.env(name, &value);
                settings.set(name, value);
            }
        }
        // The library would only warn of these, or leave every connection on TCP.
        let report = SocketSettings::read(&settings)?.report;
        settings.text("WEFTLINK_BACKEND")?.map(parse_backend).transpose()?;
        Secret::of_user(&settings)?;
        if let Some(path) = report.filter(|path| path.as_os_str() != SocketSettings::STDERR) {
            // The program's children may start in another folder.
            program.env(SocketSettings::REPORT, &path);
            let opened = std::fs::File::options().append(true).create(true).open(&path);
            opened.map_err(|cause| Error::Report { path, cause })?;
        }

        // Last, since a sanitizer's library has to be first.
        let mut preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        preloaded.push(if preloaded.is_empty() { "" } else { ":" });
        preloaded.push(library::store()?);
        let cause = program.args(&command[1..]).env("LD_PRELOAD", preloaded).exec();
        let (remedy, status) = launch::spawn_remedy(&cause);
        output::report(format_args!("cannot start {:?}: {cause}; {remedy}", command[0]));
        Ok(status.into())
    }
}
