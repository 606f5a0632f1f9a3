//! How a device is to be used, from what it offers and what the user has asked for.

use std::time::Duration;

use rustix::fs::Access;
use rustix::io::Errno;

use crate::config::Config;
use crate::urma::{Eid, Facts, Release, abi};
use crate::wire::{MIN_MESSAGE_BYTES, Mode, Path, Scheme};

/// No attribute gives this limit, but UMDK's guide and its tools do.
const CTP_MESSAGE_BYTES: u64 = 4 << 10;
/// RTP takes 64 KiB, but every receive buffer would have to be as long.
const RTP_MESSAGE_BYTES: u64 = 8 << 10;
/// Numbers of SGEs, and the inline bytes that fit a request of that size on udma. In v25.12.0 the
/// first alone sizes the send queue, which longer inline sends would overflow.
const LONG_REQUESTS: (u8, u32) = (9, 208);
const SHORT_REQUESTS: (u8, u32) = (1, 80);
const MAX_COMPLETIONS: u32 = 32 << 10;
const MIN_COMPLETIONS: u32 = 64;

#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub(crate) device: String,
    pub(crate) eid_index: u32,
    pub(crate) eid: Eid,
    pub(crate) scheme: Scheme,
    pub(crate) priority: u8,
    pub(crate) ack_timeout: u8,
    /// Half is for receives, a quarter for requests, and a quarter for what jetties say as they end.
    pub(crate) completion_depth: usize,
    pub(crate) receive_depth: usize,
    pub(crate) max_send_depth: usize,
    pub(crate) max_sge: u8,
    pub(crate) max_inline: u32,
    pub(crate) max_transfer: usize,
    pub(crate) has_atomics: bool,
}

impl Profile {
    /// Fails with words that name the device, the cause and the remedy.
    pub(crate) fn choose(facts: &Facts, config: &Config) -> Result<Self, String> {
        let (name, cap) = (&facts.name, &facts.cap);
        // liburma reports this as an I/O error.
        let opened = rustix::fs::access(&facts.path, Access::READ_OK | Access::WRITE_OK);
        if matches!(opened, Err(Errno::ACCESS | Errno::PERM)) {
            return Err(format!(
                "no permission to use {name}; let this user read and write /dev/uburma/{name}"
            ));
        }
        if !facts.was_queried {
            return Err(format!(
                "{name} cannot be queried; check this user's permission to read and write \
                 /dev/uburma/{name}, and see `dmesg`"
            ));
        }
        if !facts.ports.is_empty() && facts.active_ports().next().is_none() {
            return Err(format!("every port of {name} is down; check its cables"));
        }
        let (eid_index, eid) = choose_eid(facts, config)?;
        let (mode, path) = choose_mode_and_path(facts, config)?;
        let longest = if path == Path::Ctp { CTP_MESSAGE_BYTES } else { RTP_MESSAGE_BYTES };
        let message_bytes = cap.max_msg_size.min(longest) as usize / 64 * 64;
        let completion_depth = power_of_two(cap.max_jfc_depth.min(MAX_COMPLETIONS));
        for (limit, found, needed) in [
            ("max_msg_size", message_bytes as u32, MIN_MESSAGE_BYTES as u32),
            ("max_jfc_depth", cap.max_jfc_depth, MIN_COMPLETIONS),
            ("max_jfr_depth", cap.max_jfr_depth, MIN_COMPLETIONS / 2),
            ("max_jfs_depth", cap.max_jfs_depth, 1),
        ] {
            if found < needed {
                return Err(format!(
                    "{name} has a {limit} of {found}, and {needed} is needed; use another device"
                ));
            }
        }
        let or_message = |limit: u32| if limit == 0 { cap.max_msg_size } else { limit.into() };
        let max_transfer = or_message(cap.max_read_size).min(or_message(cap.max_write_size));
        let takes_long = cap.max_jfs_sge >= LONG_REQUESTS.0.into();
        let (max_sge, max_inline) = if takes_long { LONG_REQUESTS } else { SHORT_REQUESTS };
        Ok(Self {
            device: name.clone(),
            eid_index,
            eid,
            scheme: Scheme::new(mode, path, facts.is_bonding(), message_bytes),
            priority: choose_priority(facts, config, path)?,
            ack_timeout: config.ack_timeout,
            completion_depth: completion_depth as usize,
            receive_depth: power_of_two(cap.max_jfr_depth.min(completion_depth / 2)) as usize,
            max_send_depth: cap.max_jfs_depth as usize,
            max_sge,
            max_inline: cap.max_jfs_inline_len.min(max_inline),
            max_transfer: max_transfer.min(1 << 30) as usize,
            has_atomics: cap.atomic_feat & abi::ATOMIC_CAS_AND_FADD == abi::ATOMIC_CAS_AND_FADD,
        })
    }

    pub(crate) fn max_requests(&self) -> usize {
        (self.completion_depth / 4).min(512)
    }

    /// Each may report that it is suspended, and then that it is flushed.
    pub(crate) fn max_jetties(&self) -> usize {
        self.completion_depth / 4 / 2
    }

    /// The bonding provider has threads of its own, so its queues need their locks.
    pub(crate) fn unless_bonding(&self, flag: u32) -> u32 {
        if self.scheme.is_bonding() { 0 } else { flag }
    }

    /// Longer than a request takes to time out: by UMDK's formula, or in one of udma's four gears.
    pub(crate) fn patience(&self) -> Duration {
        let gear = Duration::from_millis(128 << (3 * (self.ack_timeout / 8)));
        gear.max(Duration::from_nanos(4096 << self.ack_timeout)) + Duration::from_secs(2)
    }
}

/// udma would round a depth up, and perhaps past its own limit.
fn power_of_two(most: u32) -> u32 {
    most.checked_ilog2().map_or(0, |power| 1 << power)
}

fn choose_eid(facts: &Facts, config: &Config) -> Result<(u32, Eid), String> {
    let (name, eids) = (&facts.name, &facts.eids);
    let chosen =
        eids.iter().find(|(index, _)| config.eid_index.is_none_or(|asked| asked == *index));
    chosen.copied().ok_or_else(|| {
        if eids.is_empty() {
            return format!("{name} has no EID; have the fabric's manager give it one");
        }
        let indices = Vec::from_iter(eids.iter().map(|(index, _)| index.to_string())).join(", ");
        format!("{name} has no EID of that index; set WEFTLINK_URMA_EID_INDEX to one of {indices}")
    })
}

/// Whether the device has this type of path, if it says.
fn has_path(facts: &Facts, mode: Mode, path: Path) -> Option<bool> {
    let by_mode = facts.path_types[usize::from(mode == Mode::Rc)];
    let by_priority = facts.priorities.iter().fold(0, |types, info| types | info.tp_type);
    let stated = [by_mode, by_priority].into_iter().filter(|&types| types != 0);
    stated.map(|types| types & path.bit() != 0).reduce(|both, has| both && has)
}

fn choose_mode_and_path(facts: &Facts, config: &Config) -> Result<(Mode, Path), String> {
    use {Mode::*, Path::*};
    let has_ctp = has_path(facts, Rm, Ctp).unwrap_or(facts.cap.feature & abi::FEATURE_CTP != 0);
    let preferred: &[_] = match (facts.is_bonding(), has_ctp) {
        // It refuses RM on one path, and its RC on many paths is not reliable. Its RC on one path
        // gets shared receive buffers only on the first port, and in v25.12.0 on none.
        (true, _) if facts.release == Release::V25 => &[(Rm, Ctp)],
        (true, _) => &[(Rm, Ctp), (Rc, Rtp)],
        // Every kind of EID takes CTP, but only a port's takes RTP.
        (false, true) => &[(Rm, Ctp), (Rm, Rtp), (Rc, Rtp), (Rc, Ctp)],
        (false, false) => &[(Rm, Rtp), (Rm, Ctp), (Rc, Rtp), (Rc, Ctp)],
    };
    let offered = preferred.iter().copied().filter(|&(mode, path)| {
        u32::from(facts.cap.trans_mode) & mode as u32 != 0
            && has_path(facts, mode, path) != Some(false)
    });
    let is_wanted = |&(mode, path): &(Mode, Path)| {
        config.mode.is_none_or(|asked| asked == mode)
            && config.path.is_none_or(|asked| asked == path)
    };
    offered.clone().find(is_wanted).ok_or_else(|| {
        let offered = Vec::from_iter(offered.map(|(mode, path)| format!("{mode} over {path}")));
        match (&facts.name, offered.join(", ").as_str()) {
            (name, "") => format!("{name} offers neither RM nor RC; use another device"),
            (name, offered) => format!(
                "{name} offers only {offered}; change WEFTLINK_URMA_MODE or WEFTLINK_URMA_TP"
            ),
        }
    })
}

/// Each priority serves one type of path.
fn choose_priority(facts: &Facts, config: &Config, path: Path) -> Result<u8, String> {
    let suits = |priority: &u8| facts.priorities[*priority as usize].tp_type & path.bit() != 0;
    let suitable = Vec::from_iter((0..=abi::MAX_PRIORITY).filter(suits));
    match (config.priority, suitable.first()) {
        (asked, None) => Ok(asked.unwrap_or(abi::MAX_PRIORITY)),
        (None, Some(&first)) => Ok(first),
        (Some(asked), _) if suitable.contains(&asked) => Ok(asked),
        (Some(asked), _) => Err(format!(
            "priority {asked} of {} is not for {path}; set WEFTLINK_URMA_PRIORITY to one of \
             {suitable:?}",
            facts.name
        )),
    }
}
