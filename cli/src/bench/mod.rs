//! `weftlink bench`.
//!
//! To add a benchmark, implement [`workloads::Workload`] and give it a row in the [`catalogue`].

mod catalogue;
mod data;
mod kv;
mod measure;
mod moe;
mod overlap;
mod reshard;
mod results;
mod services;
mod sizes;
#[cfg(all(test, any(feature = "shm", feature = "tcp")))]
mod tests;
mod tune;
mod workloads;

use std::process::ExitCode;

use weftlink::{Communicator, Op};

use self::catalogue::{Benchmark, NameParser, Participants};
use self::measure::measure;
use self::results::Results;
use self::sizes::{SizeArguments, SizeRange};
pub(crate) use self::tune::Tune;
use self::workloads::Pair;
use crate::error::{Error, Result};
use crate::job::JobArguments;

/// That of every benchmark's JSON.
const FORMAT_VERSION: u32 = 1;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Bench {
    #[command(subcommand)]
    tensors: Option<Tensors>,

    /// What to measure
    #[arg(value_name = "NAME", value_parser = NameParser, required = true)]
    benchmark: Option<&'static Benchmark>,

    #[command(flatten)]
    job: JobArguments,

    #[command(flatten)]
    sizes: SizeArguments,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

/// These have a shape, and no sweep of sizes.
#[derive(clap::Subcommand)]
enum Tensors {
    /// Convert a tensor from one layout to another
    Reshard(reshard::Reshard),
    /// Dispatch tokens to experts, and combine their results
    Moe(moe::Moe),
    /// Move scattered pages of a KV cache
    Kv(kv::Kv),
    /// Compute while an offloaded all-to-all is under way
    Overlap(overlap::Overlap),
    /// Make remote calls, beside the same traffic as plain messages
    Rpc(services::Services),
    /// Take and release a server's locks
    Lock(services::Services),
}

impl Bench {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let benchmark = match self.tensors {
            Some(Tensors::Reshard(reshard)) => return reshard.execute(),
            Some(Tensors::Moe(moe)) => return moe.execute(),
            Some(Tensors::Kv(kv)) => return kv.execute(),
            Some(Tensors::Overlap(overlap)) => return overlap.execute(),
            Some(Tensors::Rpc(services)) => return services.execute_rpc(),
            Some(Tensors::Lock(services)) => return services.execute_lock(),
            None => self.benchmark.expect("clap requires a name or a subcommand"),
        };
        let range = self.sizes.range()?;
        self.job.on_every_rank(|this| sweep(&this.communicator()?, benchmark, range, self.json))
    }
}

/// Measures each size, until a result is wrong or nobody reads the output.
fn sweep(world: &Communicator, benchmark: &Benchmark, range: SizeRange, json: bool) -> Result<()> {
    agree_on_arguments(world, benchmark, range)?;
    let sizes = benchmark.sizes.within(range, world.size());
    let mut workload = (benchmark.start)(world, sizes[sizes.len() - 1])?;
    let backends = backends_in_use(world, benchmark.participants)?;
    let mut results = Results::begin(world, benchmark, backends, sizes.len(), json);
    let mut outcome = Ok(());
    for bytes in sizes {
        let measurement = measure(world, &mut *workload, bytes)?;
        results.add(bytes, &measurement);
        if let Some(rank) = measurement.wrong.iter().position(|&wrong| wrong > 0) {
            outcome = Err(Error::Verdict(format!(
                "{} of {bytes} bytes gave rank {rank} wrong results; \
                 `weftlink check` can tell whether the backend is at fault",
                benchmark.name
            )));
        }
        let mut stop = [u8::from(outcome.is_err() || results.is_unread())];
        world.allreduce_in_place(&mut stop, Op::Max)?;
        if stop != [0] {
            break;
        }
    }
    let printed = results.finish();
    // No rank drops its window, or fails and has rank 0 killed, before all is printed.
    world.barrier()?;
    outcome.and(printed)
}

/// Ranks that differ here would wait for each other until the timeout.
fn agree_on_arguments(world: &Communicator, benchmark: &Benchmark, range: SizeRange) -> Result<()> {
    let name = benchmark.name.bytes().fold(0, |hash, byte| data::mix(hash + u64::from(byte)) >> 1);
    let mut all = vec![[0; 3]; world.size()];
    world.allgather(&[[name, range.min as u64, range.max as u64]], &mut all)?;
    let dissenter = all.iter().position(|arguments| *arguments != all[0]);
    dissenter.map_or(Ok(()), |rank| Err(Error::other_arguments(rank)))
}

/// The backends between the ranks that take part.
fn backends_in_use(world: &Communicator, participants: Participants) -> Result<Vec<String>> {
    if world.size() == 1 {
        return Ok(vec![world.backend(0)?]);
    }
    let peers = match participants {
        Participants::All => (0..world.size()).collect(),
        Participants::Pair => Vec::from_iter(Pair::of(world).partner),
    };
    let own = peers.into_iter().map(|peer| world.backend(peer)).collect::<Result<Vec<_>, _>>()?;
    let mut in_use = Vec::new();
    for name in crate::backends::FEATURES {
        let mut is_used = [u8::from(own.iter().any(|backend| backend == name))];
        world.allreduce_in_place(&mut is_used, Op::Max)?;
        in_use.extend((is_used != [0]).then(|| name.to_owned()));
    }
    Ok(in_use)
}
