//! `weftlink tune`.

mod race;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use tempfile::NamedTempFile;
use weftlink::{Builder, Communicator, Op, Tuning};
use weftlink_collectives::{Kind, Question};
use weftlink_engine::TuningFile;

use self::race::{race, winner};
use super::catalogue::{BENCHMARKS, Benchmark};
use super::sizes::{SizeRange, parse_size};
use crate::error::{Error, Result};
use crate::job::{JobArguments, Rank};
use crate::output::{Output, count_of};

const SHORTEST: usize = 32;
const WINDOWS: [usize; 4] = [64 << 10, 128 << 10, 256 << 10, 512 << 10];
/// A shorter message is sent without asking its receiver.
const SHORTEST_READ: usize = 256 << 10;
/// What is measured starts from the defaults.
const IGNORED: [&str; 4] = [
    "WEFTLINK_TUNING_FILE",
    "WEFTLINK_ALGORITHMS",
    "WEFTLINK_SHM_WINDOW",
    "WEFTLINK_SHM_READ_FROM",
];

#[derive(clap::Args)]
pub(crate) struct Tune {
    #[command(flatten)]
    job: JobArguments,

    /// The file that rank 0 writes, for a job's WEFTLINK_TUNING_FILE
    #[arg(short, long, value_name = "FILE", default_value = "weftlink-tuning.json")]
    output: PathBuf,

    /// The size not to go beyond
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "8M")]
    max_bytes: usize,
}

impl Tune {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        self.job.on_every_rank(|this| self.tune(this))
    }

    fn tune(&self, this: &Rank) -> Result<()> {
        let untuned = |builder: Builder, name: &&str| builder.setting(name, "");
        let builder = IGNORED.iter().fold(Builder::new().backend(this.backends()?), untuned);
        let world = builder.clone().init()?;
        let unwritable = |cause| Error::Unwritable { path: self.output.clone(), cause };
        // Made first, so that a wrong path costs no measurement.
        let draft = (world.rank() == 0)
            .then(|| draft_beside(&self.output))
            .transpose()
            .map_err(unwritable)?;
        let mut greatest = [self.max_bytes as u64, !self.max_bytes as u64];
        world.allreduce_in_place(&mut greatest, Op::Max)?;
        if greatest[0] != !greatest[1] {
            return Err(Error::Verdict(
                "the ranks differ in --max-bytes; give each the same".to_owned(),
            ));
        }

        let mut tuner = Tuner {
            file: TuningFile::new(world.size()),
            output: Output::of_rank(world.rank()),
            longest: self.max_bytes.max(SHORTEST),
            builder,
            world,
        };
        if tuner.has_pair_on_shm()? {
            tuner.choose_window()?;
            tuner.choose_shortest_read()?;
        }
        for benchmark in BENCHMARKS {
            Kind::named(benchmark.name)
                .map_or(Ok(()), |kind| tuner.choose_algorithms(kind, benchmark))?;
        }

        let Tuner { file, mut output, .. } = tuner;
        if let Some(mut draft) = draft {
            let text =
                serde_json::to_string_pretty(&file).expect("it has only numbers and strings");
            writeln!(draft, "{text}").map_err(unwritable)?;
            draft.persist(&self.output).map_err(|error| unwritable(error.error))?;
        }
        let (path, rules) = (self.output.display(), count_of(file.algorithms.len(), "rule"));
        output.line(format_args!(
            "Wrote {path}, with {rules}. Give it to jobs as WEFTLINK_TUNING_FILE."
        ));
        output.finish()
    }
}

/// The old file stays whole until the new one replaces it.
fn draft_beside(path: &Path) -> std::io::Result<NamedTempFile> {
    use std::os::unix::fs::PermissionsExt;

    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder)
}

struct Tuner {
    builder: Builder,
    world: Communicator,
    longest: usize,
    file: TuningFile,
    output: Output,
}

fn latency() -> &'static Benchmark {
    BENCHMARKS.iter().find(|it| it.name == "latency").expect("it is in the catalogue")
}

impl Tuner {
    fn has_pair_on_shm(&self) -> Result<bool> {
        let Self { world, .. } = self;
        let mut is_shm =
            [u8::from(world.rank() == 0 && world.size() > 1 && world.backend(1)? == "shm")];
        world.allreduce_in_place(&mut is_shm, Op::Max)?;
        Ok(is_shm != [0])
    }

    /// The same ranks, on endpoints that have one more setting.
    fn job_with(&self, name: &str, value: usize) -> Result<Communicator> {
        let Self { builder, world, .. } = self;
        let allgather = |mine: &[u8], all: &mut [u8]| world.allgather(mine, all);
        Ok(builder.clone().setting(name, value).init_from_allgather(
            world.rank(),
            world.size(),
            allgather,
        )?)
    }

    /// Every other power of two.
    fn sizes(&self, benchmark: &Benchmark, min: usize) -> Vec<usize> {
        let range = SizeRange { min, max: self.longest.max(min) };
        benchmark.sizes.within(range, self.world.size()).into_iter().step_by(2).collect()
    }

    fn choose_window(&mut self) -> Result<()> {
        let jobs = WINDOWS.iter().map(|&window| self.job_with("WEFTLINK_SHM_WINDOW", window));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        let entrants = Vec::from_iter([&self.world].into_iter().chain(&jobs));
        let ratios = race(&entrants, latency(), 2 * WINDOWS[WINDOWS.len() - 1])?;
        if let Some(place) = winner(&ratios) {
            self.file.shm_window = Some(WINDOWS[place - 1]);
            self.show(format!("a window of {} bytes", WINDOWS[place - 1]), ratios[place]);
        }
        Ok(())
    }

    /// Reading has to be faster at every size from there.
    fn choose_shortest_read(&mut self) -> Result<()> {
        let reading = self.job_with("WEFTLINK_SHM_READ_FROM", 0)?;
        for bytes in self.sizes(latency(), SHORTEST_READ).into_iter().rev() {
            let ratios = race(&[&self.world, &reading], latency(), bytes)?;
            let Some(place) = winner(&ratios) else { break };
            self.file.shm_read_from = Some(bytes);
            self.show(format!("reading {bytes} bytes"), ratios[place]);
        }
        Ok(())
    }

    fn choose_algorithms(&mut self, kind: Kind, benchmark: &Benchmark) -> Result<()> {
        for bytes in self.sizes(benchmark, SHORTEST) {
            let (world, chooser) = (&self.world, self.world.chooser());
            let len = bytes / kind.blocks_in_size(world.size());
            let question = Question { kind, len, is_ordered: false, is_mapped: false };
            let usual = chooser.choice(question).0;
            let mut others = chooser.candidates(question);
            others.retain(|other| other.left_out.is_none() && other.name != usual);

            let rules = Vec::from_iter(others.iter().map(|other| format!("{kind}:{}", other.name)));
            let tuned = |rule: &String| Ok(world.tuned(&Tuning::default().algorithms(rule)?)?);
            let tuned = rules.iter().map(tuned).collect::<Result<Vec<_>>>()?;
            let ratios =
                race(&Vec::from_iter([world].into_iter().chain(&tuned)), benchmark, bytes)?;
            if let Some(place) = winner(&ratios) {
                // Halfway to the sizes on either side.
                let rule = format!("{}:{}-{}", rules[place - 1], bytes / 2, (2 * bytes).max(1) - 1);
                self.show(rule.clone(), ratios[place]);
                self.file.algorithms.push(rule);
            }
        }
        Ok(())
    }

    fn show(&mut self, what: String, ratio: f64) {
        self.output.line(format_args!("{what} takes {ratio:.2} of the default's time"));
    }
}
