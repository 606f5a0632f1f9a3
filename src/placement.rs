//! Which cores a rank may run on, and whether it has to share them.

use bytemuck::{Pod, Zeroable};
use rustix::thread::{CpuSet, sched_getaffinity};

const WORDS: usize = CpuSet::MAX_CPU / 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Placement {
    /// The kernel's boot id, which containers on one machine have in common.
    machine: [u8; 32],
    cores: [u64; WORDS],
}

impl Placement {
    /// What cannot be read is left empty: such a rank never counts as crowded.
    pub(crate) fn of_this_process() -> Self {
        let mut placement = Self::zeroed();
        let boot_id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        placement.machine.iter_mut().zip(boot_id).for_each(|(byte, read)| *byte = read);
        if let Ok(allowed) = sched_getaffinity(None) {
            for core in (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)) {
                placement.cores[core / 64] |= 1 << (core % 64);
            }
        }
        placement
    }

    /// Whether more of the job's ranks, this one included, may use its cores than it has cores.
    pub(crate) fn is_crowded_by(&self, job: impl Iterator<Item = Self>) -> bool {
        let shares_a_core = |other: &Self| {
            other.machine == self.machine
                && other.cores.iter().zip(self.cores).any(|(a, b)| a & b != 0)
        };
        job.filter(shares_a_core).count()
            > self.cores.iter().map(|word| word.count_ones() as usize).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_is_crowded(job: &[(u8, u64)]) -> bool {
        let place = |&(machine, cores): &(u8, u64)| {
            let mut placement = Placement { machine: [machine; 32], ..Placement::zeroed() };
            placement.cores[0] = cores;
            placement
        };
        place(&job[0]).is_crowded_by(job.iter().map(place))
    }

    #[test]
    fn only_ranks_on_the_same_cores_of_the_same_machine_crowd() {
        assert!(!first_is_crowded(&[(1, 0b01), (1, 0b10)]));
        assert!(!first_is_crowded(&[(1, 0b11), (1, 0b11)]));
        assert!(!first_is_crowded(&[(1, 0b11), (1, 0b11), (2, 0b11)]));
        assert!(first_is_crowded(&[(1, 0b11), (1, 0b11), (1, 0b11)]));
        assert!(first_is_crowded(&[(1, 0b01), (1, 0b01)]));
    }
}
