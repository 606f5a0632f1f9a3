//! `weftlink bench rpc` and `weftlink bench lock`. Rank 0 is the client, and rank 1 has the server.

mod lock;
mod report;
mod rpc;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use weftlink::transport::{host, interfaces};
use weftlink::{Builder, Communicator, Op};

use self::report::{Report, Row};
use crate::error::{Error, Result};
use crate::job::{JobArguments, Rank};
use crate::output::Output;

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// Odd, so that one of them is the median.
const ROUNDS: usize = 15;
const BATCH_TIME: Duration = Duration::from_millis(10);
/// The server's rank has two endpoints on one core. After this, the idle one has gone to sleep.
const SETTLING: Duration = Duration::from_millis(3);

#[derive(clap::Args)]
pub(super) struct Services {
    #[command(flatten)]
    job: JobArguments,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

/// Both ranks run it. It does this many operations, and gives the number of wrong results.
type Work<'a> = Box<dyn FnMut(u64) -> Result<u64> + 'a>;

/// Gives the backend that it has used, and its results.
type Measure = fn(&Bench<'_>) -> Result<(String, Vec<Row>)>;

struct Case<'a> {
    name: &'static str,
    /// What one operation moves.
    bytes: usize,
    work: Work<'a>,
}

/// What a benchmark has to work with.
struct Bench<'a> {
    world: &'a Communicator,
    builder: Builder,
    /// For the server.
    listen_at: String,
}

impl Services {
    pub(super) fn execute_rpc(self) -> Result<ExitCode> {
        self.job.on_every_rank(|this| self.run(this, "rpc", rpc::measure))
    }

    pub(super) fn execute_lock(self) -> Result<ExitCode> {
        self.job.on_every_rank(|this| self.run(this, "lock", lock::measure))
    }

    fn run(&self, this: &Rank, name: &'static str, measure: Measure) -> Result<()> {
        let world = &this.communicator()?;
        if world.size() != 2 {
            return Err(Error::Verdict(format!(
                "{name} has a client and a server; give it 2 ranks"
            )));
        }
        let digest =
            |bytes: &[u8]| bytes.iter().fold(0, |it, &byte| super::data::mix(it ^ u64::from(byte)));
        let mut all = [[0; 2]; 2];
        world.allgather(
            &[[digest(name.as_bytes()), digest(&host::identity(None).unwrap_or_default())]],
            &mut all,
        )?;
        if all[0][0] != all[1][0] {
            return Err(Error::other_arguments(1));
        }
        let ip = if all[0] == all[1] {
            [127, 0, 0, 1].into()
        } else {
            interfaces::offered_ips(&this.settings)?[0]
        };
        let builder =
            Builder::new().backend(this.settings.text("WEFTLINK_BACKEND")?.unwrap_or_default());
        let (backend, rows) =
            measure(&Bench { world, builder, listen_at: SocketAddr::new(ip, 0).to_string() })?;
        let wrong = rows.iter().find(|row| row.wrong > 0).map(|row| row.case);

        let mut output = Output::of_rank(world.rank());
        Report::new(name, backend, rows).print(&mut output, self.json);
        // No rank fails, and has rank 0 killed, before all is printed.
        world.barrier()?;
        match wrong {
            None => output.finish(),
            Some(case) => Err(Error::Verdict(format!(
                "the case {case:?} gave wrong results; \
                 `weftlink check` can tell whether the backend is at fault"
            ))),
        }
    }
}

impl Bench<'_> {
    fn is_client(&self) -> bool {
        self.world.rank() == CLIENT
    }

    /// The server's rank gives its address, and the client's gets it.
    fn share(&self, address: Option<SocketAddr>) -> Result<Option<String>> {
        if let Some(address) = address {
            self.world.send(address.to_string().as_bytes(), CLIENT, 0)?;
            return Ok(None);
        }
        let mut text = [b' '; 128];
        self.world.recv(&mut text, SERVER, 0)?;
        Ok(Some(String::from_utf8_lossy(&text).trim().to_owned()))
    }

    /// The cases take turns, so that a host whose speed drifts slows them alike.
    fn measure(&self, mut cases: Vec<Case<'_>>) -> Result<Vec<Row>> {
        let mut tallies = Vec::new();
        for case in &mut cases {
            // Not 1, which would time the checking of bytes.
            let (mut count, mut wrong) = (4, 0);
            // A rank may only have lost its core for a moment, so one long batch proves nothing.
            while self.time(case, count, &mut wrong)?.min(self.time(case, count, &mut wrong)?)
                < BATCH_TIME / 2
            {
                count *= 4;
            }
            tallies.push((count, wrong, Vec::new()));
        }
        for _ in 0..ROUNDS {
            for (case, (count, wrong, times)) in cases.iter_mut().zip(&mut tallies) {
                times.push(self.time(case, *count, wrong)?);
            }
        }
        let row = |(case, (count, wrong, mut times)): (Case<'_>, (u64, u64, Vec<Duration>))| {
            times.sort_unstable();
            Row::new(case.name, case.bytes, times[ROUNDS / 2].as_secs_f64() / count as f64, wrong)
        };
        Ok(cases.into_iter().zip(tallies).map(row).collect())
    }

    /// The client's time for a batch.
    fn time(&self, case: &mut Case<'_>, count: u64, wrong: &mut u64) -> Result<Duration> {
        self.world.barrier()?;
        std::thread::sleep(SETTLING * if self.is_client() { 2 } else { 1 });
        // It wakes the other end, and is the operation whose bytes are all checked.
        let mut own_wrong = (case.work)(1)?;
        let start = Instant::now();
        own_wrong += (case.work)(count)?;
        let mut sums = [start.elapsed().as_nanos() as u64 * u64::from(self.is_client()), own_wrong];
        self.world.allreduce_in_place(&mut sums, Op::Sum)?;
        *wrong += sums[1];
        Ok(Duration::from_nanos(sums[0]))
    }
}

/// A case in which the server's rank has nothing to do itself.
fn of_client<'a, C>(
    (name, bytes): (&'static str, usize),
    client: Option<&'a C>,
    mut work: impl FnMut(&C, u64) -> Result<u64> + 'a,
) -> Case<'a> {
    Case { name, bytes, work: Box::new(move |count| client.map_or(Ok(0), |it| work(it, count))) }
}

/// Keeps `depth` operations in flight, and sums what `finish` gives.
fn pipeline<T>(
    (count, depth): (u64, u64),
    mut start: impl FnMut(u64) -> T,
    mut finish: impl FnMut(u64, T) -> Result<u64>,
) -> Result<u64> {
    let mut in_flight =
        std::collections::VecDeque::from_iter((0..depth.min(count)).map(&mut start));
    let mut wrong = 0;
    for number in 0..count {
        wrong += in_flight.pop_front().map_or(Ok(1), |oldest| finish(number, oldest))?;
        in_flight.extend((number + depth < count).then(|| start(number + depth)));
    }
    Ok(wrong)
}
