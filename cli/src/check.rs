//! `weftlink check`.

use std::process::ExitCode;
use std::time::Duration;

use weftlink::transport::conformance::{self, Outcome, Report};
use weftlink::transport::{Backend, Options};
use weftlink_bootstrap::Rendezvous;

use crate::backends;
use crate::error::{Error, Result};
use crate::job::{self, JobArguments, Rank};
use crate::output::{Output, count_of};

/// The suite's own default.
const DEFAULT_CASE_TIMEOUT: Duration = Duration::from_secs(20);
/// More than the suite has, so that a backend whose every case times out still gets its report.
const CASES_ALLOWED_FOR: u32 = 100;

#[derive(clap::Args)]
pub(crate) struct Check {
    #[command(flatten)]
    job: JobArguments,
}

impl Check {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        self.job.on_every_rank(check)
    }
}

fn check(this: &Rank) -> Result<()> {
    let named = job::named_backends(&this.settings)?;
    let all_are_needed = named.is_some();
    let backends = named.unwrap_or_else(weftlink::backends);
    let mut meeting = Meeting::join(this, backends.len())?;
    meeting.agree(&backends.iter().map(|backend| backend.name()).collect::<Vec<_>>().join(","))?;
    let mut options = Options::default();
    (options.local_ip, options.settings) = (meeting.rendezvous.local_ip(), this.settings.clone());

    let mut output = Output::of_rank(this.job.rank);
    let (mut summaries, mut failures, mut has_checked) = (Vec::new(), Vec::new(), false);
    for backend in &backends {
        let name = backend.name();
        if let Some(why) = meeting.why_unavailable(&**backend, &options)? {
            summaries.push(format!("{name}: unavailable: {why}"));
            failures
                .extend(all_are_needed.then(|| format!("backend {name} is unavailable: {why}")));
            continue;
        }
        let extent = meeting.extent(&**backend, &options)?;
        output.line(format_args!("Checking {name} on {extent}"));
        let mut show = |case: &conformance::Case| output.line(format_args!("  {case}"));
        let report = conformance::run(&**backend, &options, &mut meeting, &mut show)?;
        summaries.push(format!("{name}: {}, on {extent}", tally(&report)));
        failures.extend((!report.passed()).then(|| format!("backend {name} failed the check")));
        has_checked = true;
    }
    if !all_are_needed {
        let summary = |name| format!("{name}: unavailable: {}", backends::why_left_out(name));
        summaries.extend(backends::left_out().map(summary));
        failures.extend((!has_checked).then(|| "no backend is available".to_owned()));
    }
    output.line("Summary");
    summaries.iter().for_each(|summary| output.line(format_args!("  {summary}")));
    // A launcher may kill rank 0 as soon as another fails, so none leaves before that is printed.
    meeting.rendezvous.allgather(&[])?;
    if failures.is_empty() { output.finish() } else { Err(Error::Verdict(failures.join("; "))) }
}

fn tally(report: &Report) -> String {
    let (mut passed, mut failed, mut not_offered) = (0, 0, 0);
    for case in &report.cases {
        match case.outcome {
            Outcome::Passed => passed += 1,
            Outcome::Failed(_) => failed += 1,
            Outcome::NotOffered(_) => not_offered += 1,
        }
    }
    format!("{passed} passed, {failed} failed, {not_offered} not offered")
}

/// The job's ranks, talking through no backend that is under test.
struct Meeting {
    rendezvous: Rendezvous,
    rank: usize,
    size: usize,
}

impl Meeting {
    fn join(Rank { job, settings }: &Rank, backends: usize) -> Result<Self> {
        let (timeout, start_up) = (job::timeout(settings)?, job::start_up_timeout(settings)?);
        let mut rendezvous = job.start(settings, start_up)?.join(start_up)?;
        let cases = CASES_ALLOWED_FOR * backends.max(1) as u32;
        rendezvous.restart_timeout(timeout.unwrap_or(DEFAULT_CASE_TIMEOUT).saturating_mul(cases));
        Ok(Self { rendezvous, rank: job.rank, size: job.size })
    }

    fn agree(&mut self, plan: &str) -> Result<()> {
        let plans = self.rendezvous.allgather(plan.as_bytes())?;
        let dissenter = plans.iter().position(|plan| *plan != plans[0]);
        dissenter.map_or(Ok(()), |rank| Err(Error::other_arguments(rank)))
    }

    /// The reason of the lowest rank that cannot use the backend.
    fn why_unavailable(
        &mut self,
        backend: &dyn Backend,
        options: &Options,
    ) -> Result<Option<String>> {
        let own = backends::probe(backend, options).err();
        let own = own.map(|why| format!("rank {}: {why}", self.rank)).unwrap_or_default();
        let reasons = self.rendezvous.allgather(own.as_bytes())?;
        let first = reasons.iter().find(|reason| !reason.is_empty());
        Ok(first.map(|reason| String::from_utf8_lossy(reason).into_owned()))
    }

    /// Says which ranks the suite will link. It links only those that reach each other, so shared
    /// memory is checked within each host.
    fn extent(&mut self, backend: &dyn Backend, options: &Options) -> Result<String> {
        let transport = backend.open_preferred(options)?;
        let addresses = self.rendezvous.allgather(transport.address())?;
        let leads_group = !addresses[..self.rank].iter().any(|address| transport.reaches(address));
        let groups = self.rendezvous.allgather(&[leads_group.into()])?;
        let ranks = count_of(self.size, "rank");
        Ok(match groups.iter().filter(|leads| **leads == [1]).count() {
            1 => ranks,
            groups => format!("{ranks}, only within {groups} groups that it cannot join"),
        })
    }
}

impl conformance::Job for Meeting {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(
        &mut self,
        mine: &[u8],
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.rendezvous.allgather(mine)?)
    }
}
