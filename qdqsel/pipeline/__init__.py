"""load -> prepare -> [ select -> decide -> build ] until nothing changes -> verify -> save"""
