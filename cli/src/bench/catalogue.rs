//! The benchmarks, by name.

use std::ffi::OsStr;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use weftlink_collectives::Kind;

use super::sizes::Sizes;
use super::workloads::{Start, barrier, collectives, messages, one_sided};

#[derive(Clone, Copy)]
pub(super) enum Participants {
    /// See [`Pair`](super::workloads::Pair).
    Pair,
    All,
}

pub(super) struct Benchmark {
    pub(super) name: &'static str,
    /// What its time is the time of.
    pub(super) operation: &'static str,
    pub(super) participants: Participants,
    pub(super) sizes: Sizes,
    /// Bus bandwidth over algorithm bandwidth, for this many ranks, as nccl-tests defines it.
    pub(super) bus_factor: fn(f64) -> f64,
    pub(super) start: Start,
}

pub(super) const BENCHMARKS: &[Benchmark] = &[
    Benchmark {
        name: "latency",
        operation: "half of a message's round trip",
        participants: Participants::Pair,
        sizes: Sizes::Bytes,
        bus_factor: |_| 1.0,
        start: messages::latency,
    },
    Benchmark {
        name: "stream",
        operation: "one message, with up to 64 in flight",
        participants: Participants::Pair,
        sizes: Sizes::Bytes,
        bus_factor: |_| 1.0,
        start: messages::stream,
    },
    Benchmark {
        name: "put",
        operation: "a put and its flush",
        participants: Participants::Pair,
        sizes: Sizes::Bytes,
        bus_factor: |_| 1.0,
        start: one_sided::put,
    },
    Benchmark {
        name: "get",
        operation: "a get",
        participants: Participants::Pair,
        sizes: Sizes::Bytes,
        bus_factor: |_| 1.0,
        start: one_sided::get,
    },
    Benchmark {
        name: "atomic",
        operation: "a 64-bit fetch-and-add",
        participants: Participants::Pair,
        sizes: Sizes::Only(8),
        bus_factor: |_| 1.0,
        start: one_sided::atomic,
    },
    Benchmark {
        name: "barrier",
        operation: "a barrier",
        participants: Participants::All,
        sizes: Sizes::Only(0),
        bus_factor: |_| 1.0,
        start: barrier::barrier,
    },
    Benchmark {
        name: "broadcast",
        operation: "a broadcast from rank 0",
        participants: Participants::All,
        sizes: Sizes::Floats,
        bus_factor: |_| 1.0,
        start: |world, bytes| collectives::start(Kind::Broadcast, world, bytes),
    },
    Benchmark {
        name: "allreduce",
        operation: "an allreduce that sums f32",
        participants: Participants::All,
        sizes: Sizes::Floats,
        bus_factor: |ranks| 2.0 * (ranks - 1.0) / ranks,
        start: |world, bytes| collectives::start(Kind::Allreduce, world, bytes),
    },
    Benchmark {
        name: "reduce-scatter",
        operation: "a reduce-scatter that sums f32",
        participants: Participants::All,
        sizes: Sizes::FloatsForEachRank,
        bus_factor: |ranks| (ranks - 1.0) / ranks,
        start: |world, bytes| collectives::start(Kind::ReduceScatter, world, bytes),
    },
    Benchmark {
        name: "allgather",
        operation: "an allgather",
        participants: Participants::All,
        sizes: Sizes::FloatsForEachRank,
        bus_factor: |ranks| (ranks - 1.0) / ranks,
        start: |world, bytes| collectives::start(Kind::Allgather, world, bytes),
    },
    Benchmark {
        name: "alltoall",
        operation: "an all-to-all",
        participants: Participants::All,
        sizes: Sizes::FloatsForEachRank,
        bus_factor: |ranks| (ranks - 1.0) / ranks,
        start: |world, bytes| collectives::start(Kind::Alltoall, world, bytes),
    },
    Benchmark {
        name: "reduce",
        operation: "a reduce to rank 0 that sums f32",
        participants: Participants::All,
        sizes: Sizes::Floats,
        bus_factor: |_| 1.0,
        start: |world, bytes| collectives::start(Kind::Reduce, world, bytes),
    },
    Benchmark {
        name: "gather",
        operation: "a gather to rank 0",
        participants: Participants::All,
        sizes: Sizes::FloatsForEachRank,
        bus_factor: |ranks| (ranks - 1.0) / ranks,
        start: |world, bytes| collectives::start(Kind::Gather, world, bytes),
    },
    Benchmark {
        name: "scatter",
        operation: "a scatter from rank 0",
        participants: Participants::All,
        sizes: Sizes::FloatsForEachRank,
        bus_factor: |ranks| (ranks - 1.0) / ranks,
        start: |world, bytes| collectives::start(Kind::Scatter, world, bytes),
    },
    Benchmark {
        name: "scan",
        operation: "a scan that sums f32",
        participants: Participants::All,
        sizes: Sizes::Floats,
        bus_factor: |_| 1.0,
        start: |world, bytes| collectives::start(Kind::Scan, world, bytes),
    },
];

/// Reads a benchmark's name, whatever its letter case and wherever it has `-`, `_` or a space.
#[derive(Clone)]
pub(super) struct NameParser;

impl TypedValueParser for NameParser {
    type Value = &'static Benchmark;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        let letters = |name: &str| name.trim().replace(['-', '_', ' '], "").to_lowercase();
        let wanted = letters(&value.to_string_lossy());
        BENCHMARKS.iter().find(|benchmark| letters(benchmark.name) == wanted).ok_or_else(|| {
            // For clap's own message, which lists the names and suggests the nearest.
            let exact = PossibleValuesParser::new(names()).parse_ref(command, argument, value);
            exact.expect_err("an exact name would have been found")
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(names()))
    }
}

fn names() -> impl Iterator<Item = PossibleValue> {
    BENCHMARKS.iter().map(|benchmark| PossibleValue::new(benchmark.name).help(benchmark.operation))
}
