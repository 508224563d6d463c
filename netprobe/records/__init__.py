"""The plain records that pass between the steps of a preflight: settings, inventories, probe results, findings."""
