//! What is known of a port, and how packets leave by it.

use std::net::Ipv6Addr;
use std::sync::Arc;

use weftlink_transport::{Error, ErrorKind, Result};

use crate::config::Config;
use crate::ibv::{Context, Library, sys};
use crate::wire::{Address, Network};

const HOP_LIMIT: u8 = 255;

pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    /// Its speed in Mb/s, or zero if that is unknown.
    pub(crate) megabits: u32,
    pub(crate) numa_node: Option<u32>,
    /// Or why it cannot be used.
    route: Result<Route, String>,
    /// Its state and the like, for a user.
    facts: Vec<String>,
}

/// A port that can be used.
#[derive(Clone)]
pub(crate) struct Route {
    pub(crate) context: Arc<Context>,
    pub(crate) port: u8,
    pub(crate) network: Network,
    pub(crate) lid: u16,
    pub(crate) gid: [u8; 16],
    pub(crate) mtu: sys::ibv_mtu,
    pub(crate) max_message: usize,
    gid_index: u8,
    gid_table_len: usize,
    /// Whether packets need a routing header, as on RoCE and on virtual InfiniBand ports.
    is_global: bool,
    service_level: u8,
    traffic_class: u8,
}

impl Port {
    /// Every port of this host: at least one.
    pub(crate) fn all(library: &'static Library, config: &Config) -> Result<Vec<Self>> {
        let mut ports = Vec::new();
        for (device, context) in Context::open_all(library)? {
            match context.map(Arc::new) {
                Ok(context) => {
                    let numbers = 1..=context.limits.phys_port_cnt;
                    ports.extend(
                        numbers.map(|number| Self::query(&device, &context, number, config)),
                    );
                }
                Err(cause) => {
                    let flaw = format!(
                        "cannot be opened: {cause}; check the permissions of /dev/infiniband, \
                         `ulimit -l` and `ulimit -n`"
                    );
                    ports.push(Self::unusable(&device, 1, flaw));
                }
            }
        }
        if ports.is_empty() {
            let cause = "this host has no RDMA device; check `ibv_devices`, load the adapter's \
                         driver and ib_uverbs, and give a container /dev/infiniband";
            return Err(Error::new(ErrorKind::Unavailable, cause));
        }
        Ok(ports)
    }

    fn unusable(device: &str, number: u8, flaw: String) -> Self {
        Self {
            device: device.to_owned(),
            number,
            megabits: 0,
            numa_node: None,
            route: Err(flaw),
            facts: Vec::new(),
        }
    }

    fn query(device: &str, context: &Arc<Context>, number: u8, config: &Config) -> Self {
        let attributes = match context.query_port(number) {
            Ok(attributes) => attributes,
            Err(cause) => {
                return Self::unusable(
                    device,
                    number,
                    format!("cannot be queried: {cause}; see `dmesg`"),
                );
            }
        };
        // Sysfs knows speeds that are newer than the header.
        let first_number = |file: &str| {
            let text = std::fs::read_to_string(context.folder.join(file)).ok()?;
            text.split_whitespace().next()?.parse::<f64>().ok().filter(|number| *number >= 0.0)
        };
        let gigabits = first_number(&format!("ports/{number}/rate"));
        let node = first_number("device/numa_node");
        let facts = vec![
            context.describe_state(attributes.state),
            gigabits.map_or("speed unknown".into(), |speed| format!("{speed} Gb/s")),
            node.map_or("no NUMA node".into(), |node| format!("NUMA node {node}")),
        ];
        Self {
            device: device.to_owned(),
            number,
            megabits: (gigabits.unwrap_or(0.0) * 1000.0) as u32,
            numa_node: node.map(|node| node as u32),
            route: Route::new(context, number, &attributes, config),
            facts,
        }
    }

    pub(crate) fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }

    pub(crate) fn route(&self) -> Result<&Route> {
        self.route.as_ref().map_err(|flaw| {
            Error::new(ErrorKind::Unavailable, format_args!("port {} {flaw}", self.name()))
        })
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.route.as_ref().is_ok_and(|route| route.network == Network::INFINIBAND)
    }

    pub(crate) fn describe(&self) -> String {
        let last = match &self.route {
            Ok(Route { network, mtu, gid_index, gid, .. }) => {
                format!(
                    "{network}, MTU {}, GID {gid_index} is {}",
                    128 << mtu,
                    Ipv6Addr::from(*gid)
                )
            }
            Err(flaw) => format!("unusable: it {flaw}"),
        };
        [self.facts.as_slice(), &[last]].concat().join(", ")
    }
}

impl Route {
    fn new(
        context: &Arc<Context>,
        port: u8,
        attributes: &sys::ibv_port_attr,
        config: &Config,
    ) -> Result<Self, String> {
        if !context.has_infiniband_transport() || context.limits.max_srq == 0 {
            return Err(
                "is not InfiniBand or RoCE with shared receive queues; use another backend".into(),
            );
        }
        match attributes.state {
            sys::IBV_PORT_ACTIVE => {}
            sys::IBV_PORT_INIT | sys::IBV_PORT_ARMED => {
                return Err("is not active yet; check that a subnet manager is running".into());
            }
            _ => return Err("is down; check its cable, and that its interface is up".into()),
        }
        let is_ethernet = u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        let entry = |index| {
            let (gid, kind) = context.query_gid(port, index)?;
            let network = match (is_ethernet, kind) {
                (false, _) => Network::INFINIBAND,
                (true, sys::IBV_GID_TYPE_ROCE_V2) => Network::roce_v2(gid),
                (true, _) => Network::ROCE_V1,
            };
            Some((index, gid, network))
        };
        let (gid_index, gid, network) = match config.gid_index {
            Some(index) => entry(index).ok_or_else(|| {
                format!(
                    "has no GID {index}; unset WEFTLINK_VERBS_GID_INDEX, or see `ibv_devinfo -v`"
                )
            })?,
            None => (0..=u8::MAX)
                .take(if is_ethernet { attributes.gid_tbl_len as usize } else { 1 })
                .filter_map(entry)
                .min_by_key(|&(_, _, network)| network)
                .ok_or("has no GID; give its interface an IP address")?,
        };
        Ok(Self {
            context: context.clone(),
            port,
            network,
            lid: attributes.lid,
            gid,
            mtu: attributes.active_mtu,
            max_message: attributes.max_msg_sz as usize,
            gid_index,
            gid_table_len: attributes.gid_tbl_len as usize,
            is_global: is_ethernet
                || u32::from(attributes.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
            service_level: config.service_level,
            traffic_class: config.traffic_class,
        })
    }

    pub(crate) fn is_up(&self) -> bool {
        self.context.query_port(self.port).is_ok_and(|port| port.state == sys::IBV_PORT_ACTIVE)
    }

    /// An address that leaves with its port can return to another entry of the table.
    fn current_gid_index(&self) -> u8 {
        let is_ours = |&index: &u8| {
            self.context.query_gid(self.port, index).is_some_and(|(gid, kind)| {
                gid == self.gid && (kind == sys::IBV_GID_TYPE_ROCE_V2) == self.network.is_roce_v2()
            })
        };
        let table = (0..=u8::MAX).take(self.gid_table_len);
        [self.gid_index].into_iter().chain(table).find(is_ours).unwrap_or(self.gid_index)
    }

    pub(crate) fn path_to(&self, peer: &Address) -> sys::ibv_ah_attr {
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: peer.gid },
                flow_label: 0,
                sgid_index: self.current_gid_index(),
                hop_limit: HOP_LIMIT,
                traffic_class: self.traffic_class,
            },
            dlid: peer.lid,
            sl: self.service_level,
            is_global: self.is_global.into(),
            port_num: self.port,
            ..Default::default()
        }
    }
}
