//! Joining a job.

use std::collections::HashMap;
use std::sync::mpsc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weftlink::transport::thread::spawn_without_signals;
use weftlink::{Builder, Result};

use crate::arguments;
use crate::communicator::Communicator;
use crate::errors::{Raises, no_thread};
use crate::waiting::{blocking, receive};

/// What the thread that joins tells the caller's, which stays free for signals and for Python.
enum Step {
    Gather(Vec<u8>, mpsc::Sender<Vec<u8>>),
    Ended(Result<weftlink::Communicator>),
}

pub(crate) fn builder(settings: HashMap<String, String>, timeout: Option<f64>) -> Result<Builder> {
    let builder = settings.iter().fold(Builder::new(), |it, (name, value)| it.setting(name, value));
    Ok(match timeout {
        Some(seconds) => builder.timeout(arguments::duration(seconds)?),
        None => builder,
    })
}

/// `through` is a rank, a size, and an allgather that strangers may be able to read.
#[pyfunction]
pub(crate) fn join(
    python: Python<'_>,
    settings: HashMap<String, String>,
    timeout: Option<f64>,
    through: Option<(usize, usize, Bound<'_, PyAny>)>,
) -> Raises<Communicator> {
    let (builder, place) = (builder(settings, timeout)?, through.as_ref().map(|it| (it.0, it.1)));
    let (tell, mut steps) = mpsc::channel();
    let work = move || {
        let gather = |mine: &[u8], all: &mut [u8]| {
            let (reply, replies) = mpsc::channel();
            drop(tell.send(Step::Gather(mine.to_vec(), reply)));
            let gathered = replies.recv().ok().filter(|it| it.len() == all.len());
            gathered.map(|it| all.copy_from_slice(&it)).ok_or("the ranks differ in their number")
        };
        let joined = match place {
            Some((rank, size)) => builder.public_channel().init_from_allgather(rank, size, gather),
            None => builder.init(),
        };
        drop(tell.send(Step::Ended(joined)));
    };
    spawn_without_signals("weftlink-start", work).map_err(no_thread)?;
    loop {
        let steps = &mut steps;
        match blocking(python, || false, move |should_end| receive(should_end, steps))? {
            Step::Ended(joined) => return Ok(Communicator::of_job(joined?)),
            Step::Gather(mine, reply) => {
                let (.., allgather) = through.as_ref().expect("only then is there an allgather");
                let all = allgather.call1((PyBytes::new(python, &mine),))?;
                drop(reply.send(all.extract()?));
            }
        }
    }
}
