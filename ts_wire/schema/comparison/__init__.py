"""How two descriptions differ. The name `compare` belongs to the public function."""
