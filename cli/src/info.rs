//! `weftlink info`.

use std::process::ExitCode;

use weftlink::transport::Options;
use weftlink::transport::settings::Settings;

use crate::error::Result;
use crate::output::Output;
use crate::{backends, gpus};

pub(crate) fn execute() -> Result<ExitCode> {
    let mut options = Options::default();
    options.settings = Settings::from_env();
    let mut output = Output::of_rank(0);
    output.line(concat!("weftlink ", env!("CARGO_PKG_VERSION")));
    for backend in weftlink::backends() {
        match backends::probe(&*backend, &options) {
            Ok(devices) => {
                output.line(format_args!("{}: available", backend.name()));
                for device in devices {
                    output.line(format_args!("  {}: {}", device.name, device.description));
                }
            }
            Err(why) => output.line(format_args!("{}: unavailable: {why}", backend.name())),
        }
    }
    for name in backends::left_out() {
        output.line(format_args!("{name}: unavailable: {}", backends::why_left_out(name)));
    }
    gpus::describe(&options, &mut output);
    output.finish().map(|()| ExitCode::SUCCESS)
}
