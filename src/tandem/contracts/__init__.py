"""What crosses a process or package border. Data only."""
