//! Runs a checked allreduce and all-to-all, and prints what each rank's counters say of them.
//!
//! Usage: `survey BYTES [FILE]`. The bytes are those of a whole buffer. With a file, a rank that has
//! printed stays until it exists. With `ID_FILE` set, the ranks meet by an id that they pass in it.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use weftlink::transport::settings::parse_bytes;
use weftlink::{Builder, Communicator, JobId, Op, Reach, SharedBuffer};

/// `RANK=DEVICE` for each peer that a message has been sent to.
fn links(world: &Communicator) -> weftlink::Result<String> {
    let mut links = String::new();
    for peer in (0..world.size()).filter(|&peer| peer != world.rank()) {
        let counters = world.counters(peer)?;
        for rail in counters.rails.iter().filter(|_| counters.messages_sent > 0) {
            assert!(rail.packets_sent > 0, "{counters:?}");
            links += &format!(" {peer}={}", rail.device);
        }
    }
    Ok(links)
}

fn check_alltoall(world: &Communicator, count: usize) -> weftlink::Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let value = |from: usize, to: usize, index: usize| ((from * size + to) * count + index) as u64;
    let input = Vec::from_iter((0..size * count).map(|at| value(rank, at / count, at % count)));
    let expected = Vec::from_iter((0..size * count).map(|at| value(at / count, rank, at % count)));
    let mut output = vec![u64::MAX; size * count];
    world.alltoall(&input, &mut output)?;
    assert!(output == expected, "the all-to-all is wrong on rank {rank}");

    // Peers on this host map this memory, where they may not be able to read the heap.
    let mut shared = SharedBuffer::<u64>::zeroed(input.len())?;
    shared.copy_from_slice(&input);
    output.fill(u64::MAX);
    world.alltoall(&shared, &mut output)?;
    assert!(output == expected, "the all-to-all from shared memory is wrong on rank {rank}");
    Ok(())
}

fn join() -> weftlink::Result<Communicator> {
    let Some(file) = std::env::var_os("ID_FILE").map(PathBuf::from) else {
        return weftlink::init();
    };
    let [rank, size] = ["WEFTLINK_RANK", "WEFTLINK_SIZE"]
        .map(|name| std::env::var(name).expect(name).parse().expect(name));
    if rank == 0 {
        let (id, draft) = (Builder::new().make_id(Reach::AnyHost)?, file.with_extension("draft"));
        std::fs::write(&draft, id.to_bytes()).and_then(|()| std::fs::rename(draft, &file)).unwrap();
    }
    wait_for(&file);
    Builder::new().init_from_id(&JobId::from_bytes(&std::fs::read(file).unwrap())?, rank, size)
}

fn wait_for(file: &Path) {
    while !file.exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn run(bytes: usize, stop_file: Option<&Path>) -> weftlink::Result<()> {
    let world = join()?;
    let (rank, size) = (world.rank(), world.size() as u64);
    let multiples = |factor| (1..=bytes as u64 / 8).map(move |number| number * factor);
    let mut sums = Vec::from_iter(multiples(rank as u64 + 1));
    world.allreduce_in_place(&mut sums, Op::Sum)?;
    assert!(multiples(size * (size + 1) / 2).eq(sums), "the allreduce is wrong on rank {rank}");
    let mut report = format!("{rank} allreduce{}\n", links(&world)?);
    check_alltoall(&world, (bytes / 8).div_ceil(world.size()))?;
    report += &format!("{rank} alltoall{}\n", links(&world)?);
    report += &format!("{rank} host of {}\n", world.split_by_host()?.size());
    // In one write, for the ranks may share a file.
    std::io::stdout().write_all(report.as_bytes()).expect("stdout is open");
    world.barrier()?;
    stop_file.into_iter().for_each(wait_for);
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let bytes = arguments.first().and_then(|text| parse_bytes(text));
    run(bytes.expect("give BYTES"), arguments.get(1).map(Path::new))
        .map_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
