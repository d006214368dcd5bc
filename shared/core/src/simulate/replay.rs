//! One run of a workload on one made-up fleet.
//!
//! With no cancel or extension, planning again gives the same bookings, so a replay keeps one
//! board and books each request once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use serde_json::json;

use super::{Job, Setup, Workload, idle_node, partitionable_cards};
use crate::catalog::{Catalog, DeviceKind, Machine};
use crate::fleet::{Devices, Fleet, Node, Strategy};
use crate::layout::{CardLayout, NodeLayout};
use crate::plan::{Allowances, Ask, Board, Memory, Pool, Waiter};
use crate::time::Timestamp;

/// The name of the pool, and of its whole GPUs, in a testbed's catalog.
const POOL: &str = "gpu";

pub struct Testbed<'w> {
    pub workload: &'w Workload,
    pub setup: Setup,
    /// Sells what the workload asks for, and nothing else.
    pub catalog: Catalog,
    asks: Vec<Ask>,
}

#[derive(Default)]
pub struct Replay {
    pub starts: Vec<Option<Timestamp>>,
    pub reslices: usize,
    pub loans: usize,
}

impl<'w> Testbed<'w> {
    pub fn new(workload: &'w Workload, setup: Setup) -> Self {
        let machine = workload.machine();
        let catalog = catalog_for(workload);
        let ask = |job: &Job| {
            let sku = catalog.skus().iter().find(|sku| sku.kind == job.kind);
            // As the client does, more GPUs than one node has are asked for as whole nodes.
            let split =
                job.kind == DeviceKind::Gpu && job.count.is_multiple_of(machine.gpus_per_node);
            let nodes = if split { job.count / machine.gpus_per_node } else { 1 };
            Ask {
                sku: sku.expect("the catalog has every kind asked for").name.clone(),
                count: job.count / nodes,
                nodes,
                duration: job.duration,
                labels: BTreeMap::new(),
                policy: None,
                exact: false,
            }
        };
        let asks = workload.jobs().iter().map(ask).collect();
        Self { workload, setup, catalog, asks }
    }

    pub fn with_whole_gpus_for_slices(mut self) -> Self {
        let per_node = self.workload.machine().gpus_per_node;
        for ask in self.asks.iter_mut().filter(|ask| ask.sku != POOL) {
            ask.nodes = ask.count.div_ceil(per_node);
            ask.count = ask.count.div_ceil(ask.nodes);
            ask.sku = POOL.into();
        }
        self
    }

    pub fn machine(&self) -> &Machine {
        &self.catalog.skus()[0].machine
    }

    pub fn whole_nodes(&self, on_demand: Option<Strategy>) -> Vec<Node> {
        let whole = NodeLayout::uniform(CardLayout::Whole, self.machine().gpus_per_node);
        let nodes = self.fixed_nodes(&vec![whole; self.setup.nodes as usize]);
        nodes.into_iter().map(|node| Node { on_demand, ..node }).collect()
    }

    pub fn fixed_nodes(&self, layouts: &[NodeLayout]) -> Vec<Node> {
        let stock = |layout: &NodeLayout| layout.stock(&self.catalog, POOL, Strategy::Mixed);
        self.nodes(layouts.iter().map(|layout| Devices::Counted(stock(layout))))
    }

    pub fn partitionable_nodes(&self) -> Vec<Node> {
        self.nodes(
            (0..self.setup.nodes)
                .map(|node| partitionable_cards(self.machine(), &node.to_string())),
        )
    }

    fn nodes(&self, devices: impl Iterator<Item = Devices>) -> Vec<Node> {
        let node =
            |(index, devices)| idle_node(self.machine(), format!("node-{index:04}"), devices);
        devices.enumerate().map(node).collect()
    }

    pub fn replay(&self, nodes: Vec<Node>) -> Replay {
        self.replay_while(nodes, |_, _| ControlFlow::Continue(()))
    }

    /// Shows `watch` each request's start as soon as it is booked, and stops if it says so.
    pub fn replay_while(
        &self,
        nodes: Vec<Node>,
        mut watch: impl FnMut(&Job, Option<Timestamp>) -> ControlFlow<()>,
    ) -> Replay {
        let jobs = self.workload.jobs();
        let learns = nodes.iter().any(|node| node.on_demand.is_some());
        let pool = Pool {
            catalog: &self.catalog,
            machine: self.machine(),
            fleet: &Fleet { nodes, ..Fleet::default() },
            claims: &[],
            queue: &[],
            standing: &BTreeMap::new(),
            memory: &Memory::default(),
            allowances: Allowances { reslice: self.setup.reslice, ..Allowances::default() },
            now: jobs[0].arrival,
        };
        let mut board = Board::new(&pool);
        let mut memory = Memory::default();
        let mut replay = Replay::default();
        for (job, ask) in jobs.iter().zip(&self.asks) {
            replay.reslices += run_until(&mut board, job.arrival, &memory);
            if learns {
                memory.note_arrival(&self.catalog, ask, job.arrival);
            }
            board.advance(job.arrival, &memory);
            let (arrived, not_before) = (job.arrival, job.arrival);
            let booking = board.book(&Waiter {
                ask,
                arrived,
                has_disk: false,
                promise: None,
                not_before,
                shunned: &[],
            });
            replay.reslices += board.begin_reslices().len();
            replay.loans += usize::from(booking.as_ref().is_some_and(|booking| booking.is_loan()));
            let start = booking.map(|booking| booking.start);
            replay.starts.push(start);
            if watch(job, start).is_break() {
                return replay;
            }
        }
        let last_start = replay.starts.iter().flatten().max().copied().unwrap_or_default();
        replay.reslices += run_until(&mut board, last_start, &memory);
        replay
    }
}

/// Runs the pass that follows each end of a reservation or a re-slice. Returns the re-slices begun.
fn run_until(board: &mut Board<'_>, until: Timestamp, memory: &Memory) -> usize {
    let mut reslices = 0;
    while let Some(event) = board.next_layout_event().filter(|&event| event <= until) {
        board.advance(event, memory);
        reslices += board.begin_reslices().len();
    }
    reslices
}

fn catalog_for(workload: &Workload) -> Catalog {
    let machine = workload.machine();
    let physical = json!({
        "name": POOL,
        "instance_type": machine.instance_type,
        "gpus_per_node": machine.gpus_per_node,
        "vcpus": machine.vcpus,
        "memory_gib": machine.memory_gib,
        "efa_cards": machine.efa_cards,
        "gpu_model": machine.model.map(|model| &model.name),
    });
    let profiles = workload.jobs().iter().filter_map(|job| Some(&machine.profile(&job.kind)?.name));
    let slices = (profiles.collect::<BTreeSet<_>>().into_iter().enumerate()).map(
        |(at, profile)| json!({"name": format!("slice-{at}"), "backing": POOL, "profile": profile}),
    );
    let skus: Vec<_> = [physical].into_iter().chain(slices).collect();
    Catalog::parse(&json!({ "skus": skus }).to_string()).expect("it restates a valid catalog")
}
