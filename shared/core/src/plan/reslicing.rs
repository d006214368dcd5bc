//! Decides which on-demand nodes to empty, and which to re-slice now.

use super::Drain;
use super::board::Board;
use super::demand::Outlook;
use super::kinds::total;
use super::site::Site;
use super::track::Supply;
use crate::layout::NodeLayout;

impl Board<'_> {
    /// Settles the layouts of the idle nodes that should be re-sliced now. Nobody can be booked
    /// on their present layouts afterwards.
    pub fn begin_reslices(&mut self) -> Vec<(String, NodeLayout)> {
        let now = self.setting.pool.now;
        let mut begun = self.settle_layouts();
        // Each layout changes the supply, and so what the other idle nodes should be.
        while self.sites.iter().any(|site| site.is_idle(now)) {
            self.follow_demand();
            let more = self.settle_layouts();
            if more.is_empty() {
                break;
            }
            begun.extend(more);
        }
        begun
    }

    /// The drains that a newcomer has to respect.
    pub(super) fn drains(&mut self) -> Vec<Drain> {
        if self.to_drain.is_none() {
            self.follow_demand();
        }
        let drain = |site: &Site<'_>| Drain {
            node: site.node.name.clone(),
            by: site.next_reslice(),
            layout_of: site.resliced_at,
        };
        self.to_drain.iter().flatten().map(|&site| drain(&self.sites[site])).collect()
    }

    pub(super) fn goes_on(&self, drain: &Drain) -> bool {
        self.site_named(&drain.node).is_some_and(|site| {
            let site = &self.sites[site];
            site.may_change_layout(self.setting.pool.now) && site.resliced_at == drain.layout_of
        })
    }

    /// Of the sites whose layouts should change, plans that for the idle and notes the rest.
    fn follow_demand(&mut self) {
        let Some(demand) = &self.demand else { return };
        let sites = Outlook::new(demand, &self.sites, &self.setting).worth_changing(&self.sites);
        let is_idle = |&site: &usize| self.sites[site].is_idle(self.setting.pool.now);
        let (idle, busy): (Vec<_>, _) = sites.into_iter().partition(is_idle);
        for site in idle {
            self.sites[site].plan_reslice(&self.setting);
            self.note_change(site);
        }
        self.to_drain = Some(busy);
    }

    fn settle_layouts(&mut self) -> Vec<(String, NodeLayout)> {
        let is_due = |&site: &usize| self.sites[site].is_due(self.setting.pool.now);
        let due: Vec<_> = (0..self.sites.len()).filter(is_due).collect();
        let Some(demand) = self.demand.as_ref().filter(|_| !due.is_empty()) else {
            return Vec::new();
        };
        let mut outlook = Outlook::new(demand, &self.sites, &self.setting);
        self.to_drain = None;
        let settle = |&index: &usize| {
            let site = &mut self.sites[index];
            let filled = outlook.settle(index, &site.tracks[1].draft.take()?);
            site.tracks[1].supply = Supply::Counted(total(&filled.cards));
            Some((site.node.name.clone(), filled.layout(&self.setting.kinds)))
        };
        let layouts = due.iter().filter_map(settle).collect();
        due.into_iter().for_each(|site| self.note_change(site));
        layouts
    }
}
