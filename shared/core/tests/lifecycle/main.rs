mod edits;
mod groups;
mod pods;
mod pool;
mod scaling;
